"""An MCP server with one tool, for `agents_sdk.py`. It needs `pip install fastmcp`.

fastmcp run examples/mcp_server.py --transport http --port 8765 --no-banner
"""

from fastmcp import FastMCP

mcp = FastMCP("calculator")


@mcp.tool
def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b
