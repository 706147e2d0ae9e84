import os
import socket
import sys

import pytest

from mm_assets.media.channel import Reader, Writer, new_ring


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes the pages back")
def test_a_trickle_of_small_messages_arrives_whole_and_does_not_fill_the_ring():
    size = 257 * 4096
    ring, (near, far) = new_ring(size), socket.socketpair()
    with near, far:
        writer, reader = Writer(ring, near), Reader(ring, far)
        for number in range(3000):
            message = bytes([1 + number % 255]) * 1000
            writer.send([message])
            assert reader.receive() == [message]
    assert os.fstat(ring).st_blocks * 512 < size / 2
    os.close(ring)
