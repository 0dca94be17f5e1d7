"""Random JSON schemas whose instances are short, so that a small model can finish one."""

import random

NAMES = ["name", "lines", "public", "arguments", "a b", "é", "type", "items"]


def random_schema(rng: random.Random, depth: int = 0, top: bool = False) -> dict:
    kinds = ["string", "pattern", "integer", "number", "boolean", "null", "enum", "nullable"]
    kind = "object" if top else rng.choice(kinds + (["object", "array", "union"] * 2 if depth < 2 else []))
    match kind:
        case "string":
            return {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 10)}
        case "pattern":
            return {"type": "string", "pattern": rng.choice(["^[a-z]{2,5}$", r"^0\d{2}$", "^(on|off)$"])}
        case "integer":
            return {"type": "integer", "minimum": (low := rng.randint(-50, 50)), "maximum": low + rng.randint(0, 500)}
        case "number":
            return {"type": "number", "minimum": 0, "maximum": 10, "multipleOf": 0.5}
        case "enum":
            return {"enum": rng.sample(["red", "dark green", "😀", 3, None, True, [1]], rng.randint(1, 4))}
        case "nullable":
            return {"type": ["boolean", "null"]}
        case "array":
            items = random_schema(rng, depth + 1)
            return {"type": "array", "items": items, "minItems": rng.randint(0, 1), "maxItems": rng.randint(1, 3)}
        case "union":
            return {"anyOf": [random_schema(rng, 2), random_schema(rng, 2)]}
        case "object":
            properties = {name: random_schema(rng, depth + 1) for name in rng.sample(NAMES, rng.randint(1, 3))}
            required = [name for name in properties if rng.random() < 0.8]
            return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return {"type": kind}
