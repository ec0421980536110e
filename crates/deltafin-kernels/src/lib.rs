//! Deltafin's tensor operations, with one fixed summation order.
