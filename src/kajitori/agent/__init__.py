"""Agents, workflows, and the one loop and one runner behind them."""
