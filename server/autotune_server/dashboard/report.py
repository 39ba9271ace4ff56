"""A job's result as one page that needs no server and no network."""

import jinja2

from autotune.result import Result

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("autotune_server.dashboard"), autoescape=True, undefined=jinja2.StrictUndefined
)
_templates.filters["figure"] = lambda value, digits=0: "" if value is None else f"{value:,.{digits}f}"


def render_report(result: Result) -> str:
    return _templates.get_template("report.html").render(result=result)
