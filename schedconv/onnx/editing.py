"""Changes one Func's part of a schedule that covers many."""

from itertools import takewhile

from ..schedule.schedule import Schedule


def with_own_directives(whole: Schedule, output: str, func: str, own: Schedule) -> Schedule:
    """`output` is the Func that `whole` starts by aiming at."""
    names = {directive.name for directive in takewhile(lambda directive: directive.name != "on", own._directives)}
    kept, aim = [], output
    for directive in whole._directives:
        if directive.name == "on":
            aim = directive.arguments[0] if directive.arguments else output
        gone = "inline" in names and directive.name == "stage" and directive.arguments[0] == func
        if directive.name == "place" or not (aim == func or gone):
            kept.append(directive)
    start = Schedule(tuple(kept)).on(func)
    # Otherwise a Func with no reduction would be inlined, and have no loops to direct.
    start = start if names & {"inline", "compute_at", "compute_root"} else start.compute_root()
    return Schedule(start._directives + own._directives)
