"""Will a suite run on this machine, how fast, and for how long?"""
