"""A GPU's arithmetic, which both machines share: number formats, special functions and tensor cores."""
