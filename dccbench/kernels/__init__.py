"""The Fourier filter's back ends, and the choice among them."""
