"""`/docs`: the OpenAPI description as a plain page, which loads nothing from elsewhere."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Template

_TEMPLATE = Path(__file__).with_name("web") / "reference.html"


def reference_page(openapi: dict[str, Any]) -> str:
    named = openapi["components"]["schemas"]

    def resolve(schema: dict[str, Any]) -> dict[str, Any]:
        schema = schema.get("anyOf", [schema])[0]
        return named[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def example(schema: dict[str, Any]) -> Any:
        if "examples" in schema:
            return schema["examples"][0]
        if "items" in (schema := resolve(schema)):
            return [example(schema["items"])]
        return {name: example(field) for name, field in schema["properties"].items()}

    def sample(schema: dict[str, Any]) -> str:
        return json.dumps(example(schema), indent=2)

    template = Template(_TEMPLATE.read_text(encoding="utf-8"), autoescape=True)
    return template.render(api=openapi, named=named, resolve=resolve, sample=sample)
