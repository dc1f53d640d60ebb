"""The JSON Schema that editors use. `policies/schema.json` is a copy of it."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from sandbox.policy.schema import KINDS, SECTIONS, Document


class _ForEditors(GenerateJsonSchema):
    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> str:
    schema = Document.model_json_schema(schema_generator=_ForEditors)
    rule = schema["$defs"]["Rule"]
    rule["oneOf"] = [{"required": [kind]} for kind in KINDS]
    # To an editor `bash: true` is a boolean, and a section whose rules are commented out is null.
    rule["properties"]["bash"]["type"] = ["string", "boolean", "number"]
    for action in SECTIONS:
        schema["properties"][action]["type"] = ["array", "null"]
    return json.dumps({"$schema": _ForEditors.schema_dialect, **schema}, indent=2) + "\n"
