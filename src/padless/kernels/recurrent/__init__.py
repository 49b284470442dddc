"""The recurrent layers of hybrid models (causal convolutions, Gated DeltaNet, Mamba-2) over packed rows."""
