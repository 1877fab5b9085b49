"""Loads, prepares and scores a download with the official NAVSIM code, v1.1 or v2.2."""

import inspect
import lzma
import pickle
from dataclasses import asdict
from unittest.mock import patch

import numpy as np
import yaml
from navsim.common import dataclasses
from navsim.common.dataloader import SceneLoader
from navsim.evaluate.pdm_score import pdm_score
from navsim.planning.metric_caching.metric_cache_processor import MetricCacheProcessor
from navsim.planning.scenario_builder.navsim_scenario import NavSimScenario
from navsim.planning.simulation.planner.pdm_planner.observation.pdm_occupancy_map import PDMDrivableMap
from navsim.planning.simulation.planner.pdm_planner.scoring.pdm_scorer import PDMScorer, PDMScorerConfig
from navsim.planning.simulation.planner.pdm_planner.simulation.pdm_simulator import PDMSimulator
from nuplan.common.maps.nuplan_map.map_factory import get_maps_api

from flowsim_gym.bench.official import SAMPLING, VERSION
from support.official import _ego
from support.openscene import LOCATIONS

MAPS = "nuplan-maps-v1.0"


def official_agent(checkpoint, latent):
    import timm
    from navsim.agents.transfuser.transfuser_agent import TransfuserAgent
    from navsim.agents.transfuser.transfuser_config import TransfuserConfig

    create = timm.create_model  # the checkpoint replaces the ImageNet weights that it would download
    with patch.object(timm, "create_model", lambda *args, **given: create(*args, **given | {"pretrained": False})):
        agent = TransfuserAgent(TransfuserConfig(latent=latent), 1e-4, str(checkpoint))
    agent.initialize()
    return agent


class Official:
    metric = {"v1": "pdms", "v2": "epdms"}[VERSION]

    def __init__(self, root, scene_filter, sensors=None, sensor_config=None):
        given = {key: value for key, value in yaml.safe_load(scene_filter.read_text()).items() if key[0] != "_"}
        self.maps, self._caches = str(root / "maps"), {}
        self._loader = SceneLoader(
            root / "navsim_logs/trainval",
            sensors,
            dataclasses.SceneFilter(**given),
            sensor_config=sensor_config or dataclasses.SensorConfig.build_no_sensors(),
        )
        folder = str(scene_filter.parent / "cache")
        self._processor = MetricCacheProcessor(folder, True, *[SAMPLING] * (VERSION == "v2"))
        filtered = {"human_penalty_filter": True} if VERSION == "v2" else {}
        self._simulator, self._scorer = PDMSimulator(SAMPLING), PDMScorer(SAMPLING, PDMScorerConfig(**filtered))

    @property
    def loader(self):
        dataclasses.NUPLAN_MAPS_ROOT = self.maps  # which it otherwise reads once, on import
        return self._loader

    def scenario(self, token):
        return NavSimScenario(self.loader.get_scene_from_token(token), self.maps, MAPS)

    def cache(self, token):
        """What NAVSIM prepares for scoring a token."""
        if token not in self._caches:
            made = self._processor.compute_metric_cache(self.scenario(token))
            self._caches[token] = (
                made if VERSION == "v2" else pickle.loads(lzma.decompress(made.file_name.read_bytes()))
            )
        return self._caches[token]

    def course(self, route, pose):
        """The repaired route's blocks, and the centre line."""
        planner, ego = self._processor._pdm_closed, _ego(np.pad(pose, (0, 8)), 0)
        planner._map_api = get_maps_api(self.maps, MAPS, LOCATIONS[0])
        planner._load_route_dicts(route)
        planner._route_roadblock_correction(ego)
        planner._drivable_area_map = PDMDrivableMap.from_simulation(planner._map_api, ego, 100)
        line = planner._get_discrete_centerline(planner._get_starting_lane(ego))
        return list(planner._route_roadblock_dict), [state.array for state in line]

    def score(self, token, plan):
        """By the names of the CSV's columns."""
        given = self.cache(token), dataclasses.Trajectory(plan), SAMPLING, self._simulator, self._scorer
        if "traffic_agents_policy" not in inspect.signature(pdm_score).parameters:
            return asdict(pdm_score(*given))
        from navsim.traffic_agents_policies.log_replay_traffic_agents import LogReplayTrafficAgents

        row = pdm_score(*given, LogReplayTrafficAgents(SAMPLING))[0].iloc[0]
        weights = row["weighted_metrics_array"][:4]  # the fifth is extended comfort
        return dict(
            row, score=row["multiplicative_metrics_prod"] * (row["weighted_metrics"][:4] @ weights) / weights.sum()
        )

    def reference_m(self, token):
        """The progress that PDM-Closed earns."""
        config = self._scorer._config
        filtered, config.__dict__["human_penalty_filter"] = getattr(config, "human_penalty_filter", None), False
        self.score(token, np.zeros((8, 3), np.float32))
        config.__dict__["human_penalty_filter"] = filtered
        return self._scorer._progress_raw[0] * self._scorer._multi_metrics[:, 0].prod()
