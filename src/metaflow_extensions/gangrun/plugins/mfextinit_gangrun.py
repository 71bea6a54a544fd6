"""Adds `@gang` to Metaflow.

Every `import metaflow` loads this package, and Metaflow sends it along to wherever any step runs. So on
import it needs nothing but Metaflow and the standard library, and does nothing.
"""

STEP_DECORATORS_DESC = [("gang", ".gang_decorator.GangDecorator")]
