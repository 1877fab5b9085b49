"""Constants, and the columns of the arrays that scenes are made of. Plain numbers, so that kernels can read them."""

FRAME_S = 0.5

# The ego is nuPlan's Pacifica. Its pose is that of the rear axle.
EGO_LENGTH_M, EGO_WIDTH_M, WHEELBASE_M, AXLE_TO_CENTRE_M = 5.176, 2.297, 3.089, 1.461

# Every pose starts with these three.
X, Y, HEADING = range(3)
# The ego. ROUTE_M is how far along the route it is.
SPEED, ACCELERATION, STEERING, ROUTE_M = range(3, 7)
# An agent's track, at its box centre. PATH_M is how far it has come along its own path.
VX, VY, PATH_M = range(3, 6)
# An agent's body. It exists from frame FIRST to frame LAST, inclusive.
LENGTH, WIDTH, KIND, FIRST, LAST = range(5)
VEHICLE, CYCLIST, PEDESTRIAN, STATIC = range(4)

# A route has a row every metre. ADVISED is the limit, lowered for the bends ahead.
LIMIT, ADVISED = 3, 4
UNPOSTED_LIMIT_MPS = 11.2  # 25 mph, for lanes whose map gives no limit

# A mark is a short stroke of a line on the map: its middle, the vector along it, its line, and a detail:
# the speed limit on a lane, and the mark's number along any other line.
DX, DY, LINE, DETAIL = range(2, 6)
LANE_CENTRE, KERB, CROSSING = range(3)

# A polygon: its bounds, its run of rows in `edges`, its layer and its number within the layer.
MIN_X, MIN_Y, MAX_X, MAX_Y, EDGE_START, EDGE_STOP, LAYER, NUMBER = range(8)
DRIVABLE, LANE = range(2)

GREEN, AMBER, RED = range(3)
