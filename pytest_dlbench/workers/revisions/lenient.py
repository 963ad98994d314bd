"""Makes one of today's test files load on the baseline's code, which lacks today's new names."""

import ast

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


def rewritten(source: bytes) -> bytes:
    """Each import or definition that fails is left out, so only the tests that need it fail."""
    try:
        module = ast.parse(source)
    except SyntaxError:
        return source
    module.body = [guarded for statement in module.body for guarded in _guarded(statement)]
    return ast.unparse(ast.fix_missing_locations(module)).encode()


def _guarded(statement: ast.stmt) -> list[ast.stmt]:
    parts: list[ast.stmt]
    if isinstance(statement, ast.ImportFrom) and statement.module != "__future__":
        parts = [ast.ImportFrom(statement.module, [n], statement.level) for n in statement.names]
    elif isinstance(statement, ast.Import):
        parts = [ast.Import([name]) for name in statement.names]
    elif isinstance(statement, _DEFINITIONS):
        parts = [statement]
    else:
        return [statement]
    handler = ast.ExceptHandler(ast.Name("Exception"), None, [ast.Pass()])
    return [ast.Try([part], [handler], [], []) for part in parts]
