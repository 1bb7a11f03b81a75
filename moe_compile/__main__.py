import sys

from moe_compile.cli.main import main

sys.exit(main())
