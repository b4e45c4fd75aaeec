import os
import sys

from tests.support.cuda_sim.build import USUAL_TORCH, variables

torch = os.environ.get("CUDA_SIM_TORCH", USUAL_TORCH)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | variables(torch))
