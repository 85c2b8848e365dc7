"""Counted products."""

from collections import Counter

from threadpoolctl import threadpool_info, threadpool_limits

from matfree.operators.base import Function
from matfree.operators.counting import Counted
from matfree.parallel.space import Space


def test_one_blas_keeps_its_threads_during_a_product_and_all_get_them_back():
    def threads():
        return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]

    space, during, tally = Space.serial(3), [], Counter()
    operator = Counted(Function(space, space, lambda block: during.extend(threads()) or block), tally, "forward")
    with threadpool_limits(2):
        before = threads()
        operator.apply(space.zeros(5))
        assert threads() == before
    assert sum(count > 1 for count in during) == 1
    assert tally == {"forward": 5}
