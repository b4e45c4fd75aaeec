import os
import sys

from tests.support.cuda_sim.build import variables

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | variables())
