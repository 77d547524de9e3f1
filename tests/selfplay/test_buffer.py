from random import Random

from engine.selfplay.buffer import Buffer
from engine.selfplay.task import Task


def task(number):
    return Task("def f(x):\n    return x", (str(number),), (str(number),))


def test_a_task_is_held_once_however_it_is_spaced():
    buffer = Buffer(10, [task(1)])
    assert not buffer.add(Task("def f( x ):\n\treturn x\n", (" 1",), ("1",), "a message"), Random(0))
    assert buffer.add(task(2), Random(0))
    assert buffer.tasks == [task(1), task(2)]


def test_a_full_buffer_takes_new_tasks_and_forgets_the_evicted():
    buffer, rng = Buffer(50, map(task, range(50))), Random(0)
    for number in range(50, 100):
        assert buffer.add(task(number), rng)
        assert task(number) in buffer.tasks
    survivors = [number for number in range(50) if task(number) in buffer.tasks]
    assert len(buffer.tasks) == 50
    assert 5 < len(survivors) < 35
    assert buffer.add(task(min(set(range(50)) - set(survivors))), rng)
