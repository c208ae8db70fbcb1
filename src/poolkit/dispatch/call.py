"""The path of every call.

`dispatch(describe, args, kwargs)` runs the `Call` that `describe(*args, **kwargs)` gives. A hit is native
code for these lines, and a miss is the function below:

    key, values = walk(describe, chosen_backend.get(), args, kwargs)
    route = find_route(key, values)
    if route is None:
        return _miss(describe, args, kwargs, key, values)
    return route.present(route.run(*pick(route.picks, values)))
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from poolkit.backends.choice import chosen_backend
from poolkit.dispatch import native
from poolkit.dispatch.cache import entries
from poolkit.dispatch.frameworks import Bind, framework_of
from poolkit.dispatch.key import READERS, Key
from poolkit.dispatch.route import file_route, make_route
from poolkit.spec.problem import Order, Problem


@dataclass(slots=True)
class Call:
    """A checked call that has not run yet. Its functions serve later calls too, so they hold no array."""

    problem: Problem
    inputs: Sequence[Any]  # in the order of `problem.inputs`
    out: Any = None  # the array for the first output; required if `problem.updates`
    present: Callable[[Sequence[Any]], Any] = operator.itemgetter(0)  # from the outputs to the result
    # For `vjp`: the operand behind each differentiable argument, by the argument's name. The first leads.
    operands: Mapping[str, str] = field(default_factory=dict)
    read_values: bool = False  # the checks looked at what an array holds, so they must run every time
    order: Order | None = None  # a wish for the outputs' memory order
    bind: Bind | None = None  # by default, that of the arrays' framework

    @property
    def arrays(self) -> Sequence[Any]:
        return self.inputs if self.out is None else (*self.inputs, self.out)


def _miss(
    describe: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    key: Key | None,
    values: Sequence[Any],
) -> Any:
    """Check, describe, plan and bind. Anything but a `Call` that `describe` gives is the result.

    It is asked once for each key, so it may depend on nothing but its arguments: on an array's length only
    through the problem's lengths, and on a float that becomes one of its constants only by its class.
    """
    call = describe(*args, **kwargs)
    if type(call) is not Call:
        return call
    bind = call.bind or framework_of(call.arrays).bind
    binding = bind(call.problem, call.inputs, call.out, call.order)
    if (
        key
        and not call.read_values
        and (found := make_route(call.problem, call.arrays, binding, call.present, values))
    ):
        file_route(key, values, *found)
    return call.present(binding.run(*call.problem.arguments.values(), *call.arrays))


LOOKUP = READERS, chosen_backend.get, entries.get
dispatch = native.lazy_builtin("dispatch", (*LOOKUP, _miss))
