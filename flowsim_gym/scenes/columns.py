"""Constants, and the columns of the arrays that scenes are made of. Plain numbers, so that kernels can read them.

Each table's columns also have a static type, with which mypy checks the indices of the arrays in `sim.rows`.
"""

from typing import NewType

FRAME_S = 0.5

# By default the ego is nuPlan's Pacifica. Its pose is that of the rear axle.
EGO_LENGTH_M, EGO_WIDTH_M, WHEELBASE_M, AXLE_TO_CENTRE_M = 5.176, 2.297, 3.089, 1.461
# On nuScenes it is the Renault Zoe, as UniAD's planning metric sizes it, around the same centre.
ZOE_LENGTH_M, ZOE_WIDTH_M = 4.084, 1.85

Point = NewType("Point", int)
Heading = NewType("Heading", int)
Velocity = NewType("Velocity", int)
Size = NewType("Size", int)
Bounds = NewType("Bounds", int)
VehicleColumn = NewType("VehicleColumn", int)
EgoColumn = NewType("EgoColumn", int)
TrackColumn = NewType("TrackColumn", int)
BodyColumn = NewType("BodyColumn", int)
RouteColumn = NewType("RouteColumn", int)
LineColumn = NewType("LineColumn", int)
MarkColumn = NewType("MarkColumn", int)
PolygonColumn = NewType("PolygonColumn", int)
LightColumn = NewType("LightColumn", int)
Edge = NewType("Edge", int)
Link = NewType("Link", int)

# All the columns of each table. The first few are often shared with other tables.
type Pose = Point | Heading
type Motion = Pose | Velocity
type EgoVehicle = Size | VehicleColumn
type Ego = Pose | EgoColumn
type Track = Motion | TrackColumn
type Body = Size | BodyColumn
type Route = Pose | RouteColumn
type Line = Point | LineColumn
type Mark = Point | MarkColumn
type Polygon = Bounds | PolygonColumn
type Light = Pose | LightColumn

# The ego's vehicle. Like an agent's body, it starts with LENGTH and WIDTH.
WHEELBASE, AXLE_TO_CENTRE = map(VehicleColumn, range(2, 4))

# Every pose starts with these three.
X, Y, HEADING = Point(0), Point(1), Heading(2)
# The ego. ROUTE_M is how far along the route it is, and LATE_S how long after its due time the frame was recorded.
# BODY is 1 for the Zoe. It is how a version 1 store names its vehicle, so the column keeps its place.
SPEED, ACCELERATION, STEERING, ROUTE_M, SIDE_SPEED, SIDE_ACCELERATION, LATE_S, BODY = map(EgoColumn, range(3, 11))
EGO_COLUMNS = 11
# An agent's track, at its box centre. ANNOTATED is 0 where a reader filled a gap.
# Windows add PATH_M, how far the agent has come along its own path.
VX, VY, ANNOTATED, PATH_M = Velocity(3), Velocity(4), TrackColumn(5), TrackColumn(6)
# An agent's body. It exists from frame FIRST to frame LAST, inclusive.
# Windows add ORIGINAL, its row in the unedited log (-1 if an edit added it), whether an edit has HIDDEN it,
# and whether it is SCRIPTED: it keeps to its track, whatever is in its way.
LENGTH, WIDTH = map(Size, range(2))
KIND, FIRST, LAST, ORIGINAL, HIDDEN, SCRIPTED = map(BodyColumn, range(2, 8))
VEHICLE, CYCLIST, PEDESTRIAN, STATIC = range(4)

# A route has a row every metre. ADVISED is the limit, lowered for the bends ahead.
# POSTED is the map's own limit, 0 where it gives none. COMMAND is the data set's, or UNSAID where it has none.
LIMIT, ADVISED, POSTED, COMMAND = map(RouteColumn, range(3, 7))
UNSAID, LEFT, STRAIGHT, RIGHT, UNKNOWN = range(-1, 4)
# As in OpenScene, the command is a turn if the route, 20 m on, is more than 2 m to one side.
COMMAND_AHEAD_M, COMMAND_ASIDE_M = 20.0, 2.0
UNPOSTED_LIMIT_MPS = 11.2  # 25 mph, for lanes whose map gives no limit
LINE_M = LineColumn(2)  # after X and Y: how far along the route a point of its centre line is

# A mark is a short stroke of a line on the map: its middle, the vector along it, its line, and a detail:
# the speed limit on a lane, and the mark's number along any other line.
DX, DY, LINE, DETAIL = map(MarkColumn, range(2, 6))
LANE_CENTRE, KERB, CROSSING = range(3)

# A polygon: its bounds, its run of rows in `edges`, its layer and its number. Polygons are sorted by layer.
MIN_X, MIN_Y, MAX_X, MAX_Y = map(Bounds, range(4))
EDGE_START, EDGE_STOP, LAYER, NUMBER = map(PolygonColumn, range(4, 8))
DRIVABLE, INTERSECTION, OTHER_LANE, ROUTE_LANE = range(4)
FROM_X, FROM_Y, TO_X, TO_Y = map(Edge, range(4))
FROM_LANE, TO_LANE = map(Link, range(2))  # the numbers of a lane and of one that follows it

# A light is the pose of its stop line, and the number of the lane beyond it (-1 if that is not on the route).
GUARDED_LANE = LightColumn(3)
GREEN, AMBER, RED = range(3)

# What a lane is to a course: on its centre line, on its repaired route, or on its route as logged.
ON_LINE, ON_ROUTE, AS_LOGGED = range(3)
