"""Checks at start-up that our subclasses still fit the SGLang classes that they extend."""

import inspect


def problems(*classes: type) -> list[str]:
    """A sentence for each method marked `@override` that overrides nothing, or takes fewer arguments than
    its target, and for each unmarked method that hides one of SGLang's."""
    found = []
    for cls in classes:
        theirs = next(base for base in cls.__mro__ if not base.__module__.startswith("radixkv."))
        for ours in cls.__mro__[: cls.__mro__.index(theirs)]:
            for name, method in vars(ours).items():
                if not inspect.isfunction(method) or name.startswith("__"):
                    continue
                target, marked = getattr(theirs, name, None), getattr(method, "__override__", False)
                if target is None and marked:
                    found.append(f"{theirs.__name__} has no method {name}")
                elif target is not None and not marked:
                    found.append(f"{ours.__name__}.{name} hides a member of {theirs.__name__}")
                elif target is not None and not _accepts(method, target):
                    found.append(f"{theirs.__name__}.{name} takes other arguments than ours")
    return found


def _accepts(ours: object, theirs: object) -> bool:
    """Whether `ours` can be called with all the arguments of `theirs`."""
    assert callable(ours)
    assert callable(theirs)
    parameters = inspect.signature(theirs).parameters.values()
    positional = [None for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    try:
        inspect.signature(ours).bind(
            *positional, **{p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY}
        )
    except TypeError:
        return False
    return True
