"""`env=calculator`: one tool, which is safe on any text. `reward=math` judges the last reply."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

# With no powers and no exponents, a result has about as many digits as its expression.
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
        value = _value(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise ValueError(RULE) from None
    except ZeroDivisionError:
        raise ValueError("Cannot divide by zero.") from None
    return str(value) if value.denominator == 1 else f"{float(value):.15g}"


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))  # 0.1 as written, not as a float holds it
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATIONS:
            return OPERATIONS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATIONS:
            return OPERATIONS[type(sign)](_value(left), _value(right))
    raise ValueError(RULE)


tools = [calculator]
