"""The compiler: a trace makes a graph, passes improve it, and one of two back ends replays it."""
