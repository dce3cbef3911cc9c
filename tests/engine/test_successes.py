"""The successes that a pool process leaves in shared memory."""

from celerybus.engine.successes import Successes

TOKEN = 2**52 - 1


def test_another_reader_of_the_memory_finds_each_success_exactly():
    cells = memoryview(bytearray(8 * Successes.CELLS)).cast("d")
    Successes(cells).add(TOKEN, 2**53 - 1, 0.25)

    assert Successes(cells).read() == {(TOKEN, 2**53 - 1): 0.25}


def test_the_newest_replace_the_oldest():
    successes = Successes(memoryview(bytearray(8 * 3 * 4)).cast("d"))
    for subject in range(1, 7):
        successes.add(TOKEN, subject, 0.0)

    assert sorted(subject for _, subject in successes.read()) == [3, 4, 5, 6]
