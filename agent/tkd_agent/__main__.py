import sys

from tkd_agent.cli import main

sys.exit(main())
