import sys

from asrkit.cli.main import main

sys.exit(main())
