import sys
from pathlib import Path

# The models here are pickled by the name of their module, which the engine imports from its file.
sys.path.insert(0, str(Path(__file__).parent))
