"""How often the gate promotes in simulated worlds whose true lift is known."""
