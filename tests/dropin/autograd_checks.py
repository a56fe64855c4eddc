"""Holds a function's gradients against those of float64 autograd."""

import torch


def gradients_of(function, inputs, wanted, incoming, create_graph=False):
    """Those of the inputs at the positions `wanted`. An `incoming` of None leaves a result out."""
    leaves = [x if x is None else x.detach() for x in inputs]
    sources = [leaves[position].requires_grad_() for position in wanted]
    with torch.enable_grad():
        results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    pairs = [
        (result, gradient.to(result.dtype))
        for result, gradient in zip(results, incoming, strict=True)
        if gradient is not None and result.requires_grad
    ]
    outputs, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(
        outputs, sources, gradients, create_graph=create_graph, materialize_grads=True
    )


def assert_right_gradients(ours, exact, inputs, wanted, incoming, atol):
    """Requires one rounding plus `atol`, the same bits twice, and that nothing given changes.

    The bound holds for the kernels, and for the formulas that serve a second derivative.
    """
    given = [x for x in (*inputs, *incoming) if x is not None]
    before = [x.clone() for x in given]
    first, second = (gradients_of(ours, inputs, wanted, incoming) for _ in range(2))
    widened = [x if x is None else x.double() for x in inputs]
    of_formulas = gradients_of(ours, inputs, wanted, incoming, create_graph=True)
    exact_ones = gradients_of(exact, widened, wanted, incoming)
    for actual, expected in zip((*first, *of_formulas), exact_ones * 2, strict=True):
        rtol = torch.finfo(actual.dtype).eps / 2 + 2e-6
        torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=atol)
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, given, before))


def assert_right_higher_orders(ours, exact, *inputs):
    """Second derivatives and batched gradients, of a function of fp32 tensors with one result."""

    def derivatives(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        result = function(*leaves)
        batch = torch.arange(2.0 * result.numel()).sin().view(2, *result.shape).to(result)
        first = torch.autograd.grad(result, leaves, batch[0], create_graph=True)
        penalty = sum((x * leaf).square().sum() for x, leaf in zip(first, leaves, strict=True))
        options = {"retain_graph": True, "materialize_grads": True}
        return (
            *torch.autograd.grad(penalty, leaves, **options),
            *torch.autograd.grad(result, leaves, batch, is_grads_batched=True, retain_graph=True),
            *torch.vmap(lambda each: torch.autograd.grad(result, leaves, each, **options))(batch),
        )

    with torch.enable_grad():
        actual, expected = derivatives(ours, torch.float32), derivatives(exact, torch.float64)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_dtype=False)


def saved_by(function, *inputs):
    """The addresses of the tensors that `function` keeps for its backward pass."""
    saved = set()

    def keep(tensor):
        saved.add(tensor.data_ptr())
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        function(*inputs)
    return saved
