from random import Random

from engine.config import Config, SelfPlay
from engine.selfplay.buffer import Buffer, Buffers, Offer
from engine.selfplay.task import Task


def task(number, body="x"):
    return Task(f"def f(x):\n    return {body}", (str(number),), (str(number),))


def test_a_task_is_held_once_however_it_is_spaced():
    buffer = Buffer(SelfPlay(), [task(1)])
    buffer.add(Task("def f( x ):\n\treturn x\n", (" 1",), ("1",), "a message"), Random(0))
    buffer.add(task(2), Random(0))
    assert list(buffer) == [task(1), task(2)]


def test_a_full_buffer_takes_new_tasks_and_forgets_the_evicted():
    buffer = Buffer(SelfPlay(buffer_size=50), map(task, range(50)))
    rng = Random(0)
    for number in range(50, 100):
        buffer.add(task(number), rng)
        assert task(number) in list(buffer)
    survivors = [number for number in range(50) if task(number) in list(buffer)]
    assert len(buffer) == 50
    assert 5 < len(survivors) < 35
    assert [number for number in range(50) if task(number) in buffer] == survivors


def test_a_structure_is_a_repeat_while_the_buffer_has_its_limit_of_it():
    buffer = Buffer(SelfPlay(buffer_size=2, structure_limit=2), [task(1, "x + 1")])
    assert task(3, "x + 3") not in buffer
    buffer.add(task(2, "x + 2"), Random(0))
    earlier = buffer.copy()
    assert task(3, "x + 3") in buffer
    buffer.add(task(3, "x * 3"), Random(0))  # It evicts one of them.
    assert task(3, "x + 3") not in buffer
    assert task(3, "x + 3") in earlier


def test_the_limit_drops_no_seed_and_blames_no_proposer_for_a_program_that_it_was_handed():
    buffer = Buffer(SelfPlay(structure_limit=1), map(task, range(5)))
    assert buffer.consider(Offer(Task(task(0).program, ("1", "2"), ("1", "2")), 0.5), Random(0))
    assert list(buffer) == [task(number) for number in range(5)]


def test_a_task_that_is_not_learnable_can_be_new_without_being_kept():
    buffers = Buffers(Config("none", selfplay=SelfPlay(keep="learnable")), {"deduction": []})
    offers = [
        Offer(task(1), 0),
        Offer(task(2), 0.5),
        Offer(task(3), 1),
        Offer(task(2), 0),
        Offer(task(3), 1),
        None,
    ]
    assert buffers.commit(0, "deduction", offers) == [True, True, True, False, False, False]
    assert [kept.inputs for kept in buffers.tasks()["deduction"]] == [("2",)]
