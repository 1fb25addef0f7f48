"""Every operator, by family. Each is one frozen dataclass.

It has the attributes, the rules for shapes and cost, and the NumPy meaning that CpuRef runs.
"""

from shoal.graph.ir import Op as Op
from shoal.graph.ops.activation import *
from shoal.graph.ops.algebra import *
from shoal.graph.ops.arithmetic import *
from shoal.graph.ops.attention import *
from shoal.graph.ops.audio import *
from shoal.graph.ops.bits import *
from shoal.graph.ops.blockwise import *
from shoal.graph.ops.cache import *
from shoal.graph.ops.complex_numbers import *
from shoal.graph.ops.composite import *
from shoal.graph.ops.control import *
from shoal.graph.ops.conversion import *
from shoal.graph.ops.convolution import *
from shoal.graph.ops.custom import *
from shoal.graph.ops.deferred import *
from shoal.graph.ops.detection import *
from shoal.graph.ops.dynamic import *
from shoal.graph.ops.functions import *
from shoal.graph.ops.indexing import *
from shoal.graph.ops.landmarks import *
from shoal.graph.ops.layout import *
from shoal.graph.ops.linear import *
from shoal.graph.ops.logic import *
from shoal.graph.ops.lstm_variants import *
from shoal.graph.ops.noise import *
from shoal.graph.ops.normalization import *
from shoal.graph.ops.numeric import Binary as Binary
from shoal.graph.ops.numeric import Clamped as Clamped
from shoal.graph.ops.numeric import Numeric as Numeric
from shoal.graph.ops.numeric import Unary as Unary
from shoal.graph.ops.pooling import *
from shoal.graph.ops.recurrent import *
from shoal.graph.ops.reduction import *
from shoal.graph.ops.resize import *
from shoal.graph.ops.sampling import *
from shoal.graph.ops.search import *
from shoal.graph.ops.sequences import *
from shoal.graph.ops.slicing import *
from shoal.graph.ops.spatial import *
from shoal.graph.ops.spectral import *
from shoal.graph.ops.suppression import *
from shoal.graph.ops.trigonometry import *
