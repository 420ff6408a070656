"""The choice of a data-parallel rank."""

from pdserve_engine.ranks import choose_rank


def test_a_conversation_keeps_its_rank_until_that_rank_is_overloaded():
    jobs, taken = [0, 0], []
    for _ in range(40):
        taken.append(choose_rank(7, jobs, range(2)))
        jobs[taken[-1]] += 1
    assert taken[:8] == [1] * 8 and 14 <= taken.count(0) < 20
    assert [choose_rank(affinity, [0, 0], range(2)) for affinity in (7, 8)] == [1, 0]


def test_a_rank_without_room_is_passed_over_even_for_a_busy_one():
    assert choose_rank(1, [0, 0, 0, 0], [0, 3]) == 3
    assert choose_rank(1, [40, 0, 50, 0], [0, 2]) == 0
