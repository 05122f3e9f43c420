"""`make bench`: whole models beside other int8 runtimes, each in a process of its own."""
