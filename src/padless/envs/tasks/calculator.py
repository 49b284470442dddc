"""`env=calculator`: a calculator tool that is safe to call on any text. `reward=math` scores the last reply.

The tool's docstring and error messages are part of the model's prompt, so editing them changes training.
"""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

# Powers and exponents are not allowed, so a result has about as many digits as its expression.
ARITHMETIC = re.compile(r"[0-9.+\-*/() ]{1,200}")
OPERATIONS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
RULE = "Use only numbers, brackets and + - * /, in at most 200 characters."


def calculator(expression: str) -> str:
    """Does arithmetic.

    Args:
        expression: numbers and + - * /
    """
    text = str(expression).strip()
    if not ARITHMETIC.fullmatch(text):
        raise ValueError(RULE)
    try:
        value = _evaluate(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise ValueError(RULE) from None
    except ZeroDivisionError:
        raise ValueError("Cannot divide by zero.") from None
    return str(value) if value.denominator == 1 else f"{float(value):.15g}"


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))  # exactly 0.1, not the nearest float
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATIONS:
            return OPERATIONS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATIONS:
            return OPERATIONS[type(sign)](_evaluate(left), _evaluate(right))
    raise ValueError(RULE)


tools = [calculator]
