import itertools

import pytest
import torch

from structsurgeon.solvers.allocation import Curve, Frontier, allocate


def test_every_prefix_of_the_frontier_is_the_best_choice_for_its_bytes():
    sizes, errors = torch.randint(1, 9, (4, 5)).cumsum(1), torch.rand(4, 5).sort(descending=True).values
    frontier, rows = Frontier.of(sizes, errors), torch.arange(4)
    choices = torch.tensor([*itertools.product(range(5), repeat=4)])
    for size, error in zip(frontier.sizes.tolist(), frontier.errors.tolist(), strict=True):
        chosen = frontier.within(size)
        assert sizes[rows, chosen].sum() == size
        assert errors[rows, chosen].sum() == pytest.approx(error)
        assert errors[rows, choices].sum(1)[sizes[rows, choices].sum(1) <= size].min() == pytest.approx(error)


@pytest.mark.parametrize("total", range(60, 700, 37))
def test_discrete_choices_are_kept_to_and_a_curve_takes_what_they_leave(total):
    sizes = [torch.tensor(each) for each in ([20, 45, 100, 210], [10, 90], [30], [0, 33, 66, 99, 132])]
    curves = [Curve(each, scale / (each + 10.0), False) for each, scale in zip(sizes, (9, 2, 5, 1), strict=True)]
    errors = [dict(zip(curve.sizes.tolist(), curve.errors.tolist(), strict=True)) for curve in curves]

    def error(chosen):
        return sum(own[size] for own, size in zip(errors, chosen, strict=True))

    chosen = allocate(curves, total)
    assert sum(chosen) <= total
    # No choice is better by more than the gain of the one move that did not fit.
    assert error(chosen) <= min(error(each) for each in itertools.product(*errors) if sum(each) <= max(60, total - 110))
    mixed = allocate([*curves[:3], Curve(torch.arange(0, 1000, 50), 1 / torch.arange(1.0, 21))], total)
    assert sum(mixed) == total and all(size in own for size, own in zip(mixed[:3], errors, strict=False))


@pytest.mark.parametrize("seed", range(5))
def test_discrete_choices_get_the_least_error_of_all_combinations(seed):
    torch.manual_seed(seed)
    curves = [
        Curve(torch.randint(1, scale, (4,)).cumsum(0), torch.rand(4).sort(descending=True).values * scale, False)
        for scale in (900, 40, 50, 60, 300)
    ]
    total = sum(int(curve.sizes[0] + curve.sizes[-1]) // 2 for curve in curves)
    choices = [dict(zip(curve.sizes.tolist(), curve.errors.tolist(), strict=True)) for curve in curves]
    errors = {sizes: sum(map(dict.get, choices, sizes)) for sizes in itertools.product(*choices) if sum(sizes) <= total}
    assert errors[tuple(allocate(curves, total))] == pytest.approx(min(errors.values()))
