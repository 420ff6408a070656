"""The choice of a data-parallel rank."""

from pdserve_engine.vllm.ranks import Ranks


def test_a_conversation_keeps_its_rank_until_that_rank_is_overloaded():
    ranks = Ranks(2)
    taken = [ranks.take(7) for _ in range(40)]
    assert taken[:8] == [1] * 8 and 14 <= taken.count(0) < 20
    for rank in taken:
        ranks.give_back(rank)
    assert (ranks.take(7), ranks.take(8)) == (1, 0)
