import pytest
import trio

from engine.errors import Died
from engine.node.children import Children

INTERRUPTED = ["/bin/sh", "-c", "kill -INT $$"]


async def test_a_child_that_ctrl_c_ends_leaves_the_engine_time_to_stop(tmp_path):
    async with trio.open_nursery() as nursery:
        await Children(nursery, tmp_path).start("child", INTERRUPTED, {})
        await trio.sleep(0.3)
        nursery.cancel_scope.cancel()
    assert nursery.cancel_scope.cancelled_caught


async def test_its_death_is_reported_if_the_engine_does_not_stop(tmp_path):
    with pytest.RaisesGroup(pytest.RaisesExc(Died, match="Interrupt")):
        async with trio.open_nursery() as nursery:
            await Children(nursery, tmp_path).start("child", INTERRUPTED, {})
