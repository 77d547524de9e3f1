"""Checks a predicted output, or a predicted call, against a program's true output."""

import ast
import json
from typing import Any

from engine.evaluation.harnesses.plainness import require_plain


def f(arguments: str) -> bool:
    code, function, output, answer, is_call = json.loads(arguments)
    scope: dict[str, Any] = {}
    exec(code, scope)
    # An answer cannot have the function work it out.
    for_answer = {name: value for name, value in scope.items() if name != function}
    tree = ast.parse(answer.strip(), mode="eval")
    match tree.body:
        case ast.Call(func=ast.Name(id=name)) as call if is_call and name == function:
            call.func = ast.parse("lambda *positional, **keywords: (positional, keywords)", mode="eval").body
            positional, keywords = eval(compile(tree, "<answer>", "eval"), for_answer)
            require_plain((positional, keywords))
            result = scope[function](*positional, **keywords)
        case expression if not is_call and not isinstance(expression, ast.BoolOp):
            result = eval(compile(tree, "<answer>", "eval"), for_answer)
        case _:
            return False
    require_plain(result)
    return bool(eval(output, scope) == result)
