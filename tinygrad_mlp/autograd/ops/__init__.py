"""Every op, by family. Where an op takes settings, `name_op` is its record and `name` is what users call."""

from tinygrad_mlp.autograd.ops.activations import *
from tinygrad_mlp.autograd.ops.arithmetic import *
from tinygrad_mlp.autograd.ops.corners import *
from tinygrad_mlp.autograd.ops.derived import *
from tinygrad_mlp.autograd.ops.determinants import *
from tinygrad_mlp.autograd.ops.indexing import *
from tinygrad_mlp.autograd.ops.keys import *
from tinygrad_mlp.autograd.ops.linalg import *
from tinygrad_mlp.autograd.ops.logic import *
from tinygrad_mlp.autograd.ops.norms import *
from tinygrad_mlp.autograd.ops.primitives import *
from tinygrad_mlp.autograd.ops.probability import *
from tinygrad_mlp.autograd.ops.products import *
from tinygrad_mlp.autograd.ops.rearranging import *
from tinygrad_mlp.autograd.ops.reductions import *
from tinygrad_mlp.autograd.ops.selection import *
from tinygrad_mlp.autograd.ops.shapes import *
from tinygrad_mlp.autograd.ops.squares import *
from tinygrad_mlp.autograd.ops.zeros import *
