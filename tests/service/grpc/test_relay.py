import pytest

from convserve.service.grpc.relay import GOAWAY, Frames


def frame(kind, flags, payload):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + (1).to_bytes(4) + payload


SETTINGS, DATA = frame(4, 0, b""), frame(0, 0, GOAWAY * 20)
HEADER_BLOCK = frame(1, 0, b"abc") + frame(9, 0, b"de") + frame(9, 4, b"f")
UNITS = [SETTINGS, frame(1, 4, b"whole"), DATA, HEADER_BLOCK, frame(0, 1, b"")]
STREAM = b"".join(UNITS)


@pytest.mark.parametrize("step", [1, 7, len(STREAM)])
def test_a_goaway_comes_at_the_first_place_where_a_frame_may(step):
    def forward(frames, data):
        return b"".join(frames.forward(data[at : at + step]) for at in range(0, len(data), step))

    places = [len(b"".join(UNITS[: count + 1])) for count in range(len(UNITS))]
    for asked in range(len(STREAM) + 1):
        frames, place = Frames(), min(place for place in places if place >= asked)
        sent = forward(frames, STREAM[:asked]) + frames.go_away() + forward(frames, STREAM[asked:])
        assert sent == STREAM[:place] + GOAWAY + STREAM[place:]
