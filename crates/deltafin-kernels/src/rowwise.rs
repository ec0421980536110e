//! Operations in which each row stands alone: norms, gates, residual mixes and rotations.

use candle_core::{Result, Tensor};

use crate::math;
use crate::op::{self, Rows, ensure};
use crate::{Backend, Vector};

/// The weights with which a sublayer reads AttnRes's blocks.
pub struct MixWeights {
    /// What each input is scored against.
    pub query: Vector,
    /// Of the norm that follows.
    pub norm: Vector,
    /// Of the scores and the norm alike.
    pub eps: f32,
}

impl Backend {
    /// `weight ⊙ x / sqrt(mean(x²) + eps)`, over each run of `weight.len()` values: a row or a head.
    pub fn rms_norm(&self, x: &Tensor, weight: &Vector, eps: f32) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return gpu.rms_norm(x, weight, eps, None);
        }
        let weight: &[f32] = weight;
        op::apply("rms_norm", x, x.dim(1)?, |x, out| {
            ensure!(x.width.is_multiple_of(weight.len()));
            let x = Rows::new(x.values, weight.len());
            self.each_row(
                out,
                x.width,
                #[inline(always)]
                |row, out| {
                    let factor = math::inverse_rms(x.row(row), eps);
                    for ((out, x), weight) in out.iter_mut().zip(x.row(row)).zip(weight) {
                        *out = weight * (x * factor);
                    }
                },
            );
            Ok(())
        })
    }

    /// `rms_norm(x) ⊙ σ(gate)`
    pub fn gated_norm(
        &self,
        x: &Tensor,
        weight: &Vector,
        eps: f32,
        gate: &Tensor,
    ) -> Result<Tensor> {
        match &self.gpu {
            Some(gpu) => gpu.rms_norm(x, weight, eps, Some(gate)),
            None => self.sigmoid_gate(&self.rms_norm(x, weight, eps)?, gate),
        }
    }

    /// `x · factor`
    pub fn scale(&self, x: &Tensor, factor: f64) -> Result<Tensor> {
        match &self.gpu {
            Some(gpu) => gpu.scale(x, factor as f32),
            None => x * factor,
        }
    }

    /// `x + (a + b)`
    pub fn add_sum(&self, x: &Tensor, [a, b]: &[Tensor; 2]) -> Result<Tensor> {
        match &self.gpu {
            Some(gpu) => gpu.add_sum(x, a, b),
            None => self.add(x, &self.add(a, b)?),
        }
    }

    /// `x + y`. candle's own sum would start a second pool of threads.
    pub fn add(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return gpu.add(x, y);
        }
        ensure!(x.dims() == y.dims());
        op::apply("add", x, x.dim(1)?, |x, out| {
            op::borrow(&[y], |y| {
                self.each_row(
                    out,
                    x.width,
                    #[inline(always)]
                    |row, out| {
                        for ((out, x), y) in out.iter_mut().zip(x.row(row)).zip(y[0].row(row)) {
                            *out = x + y;
                        }
                    },
                );
                Ok(())
            })
        })
    }

    /// `x ⊙ σ(gate)`
    pub fn sigmoid_gate(&self, x: &Tensor, gate: &Tensor) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return gpu.sigmoid_gate(x, gate);
        }
        ensure!(x.dims() == gate.dims());
        op::apply("sigmoid_gate", x, x.dim(1)?, |x, out| {
            op::borrow(&[gate], |gate| {
                self.each_row(
                    out,
                    x.width,
                    #[inline(always)]
                    |row, out| {
                        for ((out, x), &gate) in
                            out.iter_mut().zip(x.row(row)).zip(gate[0].row(row))
                        {
                            *out = x * math::sigmoid(gate);
                        }
                    },
                );
                Ok(())
            })
        })
    }

    /// Adds `addend`, if there is one, to `last`. Then gives the norm of AttnRes's mix of `blocks` and `last`.
    pub fn mix_and_norm(
        &self,
        blocks: &[Tensor],
        last: &mut Tensor,
        addend: Option<Tensor>,
        weights: &MixWeights,
    ) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return gpu.mix_and_norm(blocks, last, addend.as_ref(), weights);
        }
        if let Some(addend) = addend {
            *last = self.add(last, &addend)?;
        }
        let MixWeights { query, norm, eps } = weights;
        self.rms_norm(&self.residual_mix(blocks, last, query, *eps)?, norm, *eps)
    }

    /// AttnRes on the CPU: `Σᵢ aᵢ·vᵢ` over `blocks` and then `last`, with `a = softmax(query · unit(vᵢ))`.
    pub(crate) fn residual_mix(
        &self,
        blocks: &[Tensor],
        last: &Tensor,
        query: &Vector,
        eps: f32,
    ) -> Result<Tensor> {
        ensure!(
            last.dim(1)? == query.len() && blocks.iter().all(|block| block.dims() == last.dims())
        );
        op::apply("residual_mix", last, query.len(), |last, out| {
            op::borrow(&blocks.iter().collect::<Vec<_>>(), |blocks| {
                self.each_row(
                    out,
                    query.len(),
                    #[inline(always)]
                    |row, out| {
                        let inputs = blocks.iter().chain([&last]).map(|input| input.row(row));
                        let mut shares = Vec::with_capacity(blocks.len() + 1);
                        for v in inputs.clone() {
                            shares.push(math::dot(v, query) * math::inverse_rms(v, eps));
                        }
                        math::softmax(&mut shares);
                        for (share, v) in shares.into_iter().zip(inputs) {
                            for (out, v) in out.iter_mut().zip(v) {
                                *out = share.mul_add(*v, *out);
                            }
                        }
                    },
                );
                Ok(())
            })
        })
    }

    /// The turns that [`Self::rotate`] applies at `positions` to heads of width `dim`: a row's
    /// cosines, then its sines.
    pub fn rotations(&self, positions: &[usize], dim: usize, theta: f32) -> Result<Tensor> {
        ensure!(dim > 0 && dim.is_multiple_of(2));
        let speed = |pair: usize| 1.0 / libm::powf(theta, (2 * pair) as f32 / dim as f32);
        self.rotations_by(positions, &(0..dim / 2).map(speed).collect::<Vec<_>>())
    }

    /// The same for any `speeds`: each pair's angle for one position.
    pub fn rotations_by(&self, positions: &[usize], speeds: &[f32]) -> Result<Tensor> {
        ensure!(!speeds.is_empty());
        let dim = 2 * speeds.len();
        let mut out = vec![0.0; positions.len() * dim];
        self.pool.rows(&mut out, dim, |row, out| {
            for (pair, speed) in speeds.iter().enumerate() {
                (out[dim / 2 + pair], out[pair]) = libm::sincosf(positions[row] as f32 * speed);
            }
        });
        self.upload(out, dim)
    }

    /// Rotary positions: turns each pair `(i, i + dim/2)` of each head.
    pub fn rotate(&self, x: &Tensor, rotations: &Tensor) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return gpu.turn(x, rotations, rotations.dim(1)?, false);
        }
        op::apply("rotate", x, x.dim(1)?, |x, out| {
            op::borrow(&[rotations], |rotations| {
                let (turns, half) = (rotations[0], rotations[0].width / 2);
                ensure!(turns.count == x.count && x.width.is_multiple_of(2 * half));
                self.each_row(
                    out,
                    x.width,
                    #[inline(always)]
                    |row, out| {
                        let (cos, sin) = turns.row(row).split_at(half);
                        for (out, x) in out.chunks_mut(2 * half).zip(x.row(row).chunks(2 * half)) {
                            for i in 0..half {
                                out[i] = x[i] * cos[i] - x[half + i] * sin[i];
                                out[half + i] = x[i] * sin[i] + x[half + i] * cos[i];
                            }
                        }
                    },
                );
                Ok(())
            })
        })
    }

    /// Turns the adjacent pairs `(2i, 2i + 1)` at the end of each head of width `head`, as many as
    /// `rotations` has turns. The values before them are copied.
    pub fn rotate_pairs(&self, x: &Tensor, rotations: &Tensor, head: usize) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return gpu.turn(x, rotations, head, true);
        }
        op::apply("rotate_pairs", x, x.dim(1)?, |x, out| {
            op::borrow(&[rotations], |rotations| {
                let (turns, pairs) = (rotations[0], rotations[0].width / 2);
                ensure!(
                    turns.count == x.count && 2 * pairs <= head && x.width.is_multiple_of(head)
                );
                self.pool.rows(out, x.width, |row, out| {
                    let (cos, sin) = turns.row(row).split_at(pairs);
                    out.copy_from_slice(x.row(row));
                    for out in out.chunks_mut(head) {
                        let tail = out[head - 2 * pairs..].as_chunks_mut().0;
                        for (([a, b], cos), sin) in tail.iter_mut().zip(cos).zip(sin) {
                            (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
                        }
                    }
                });
                Ok(())
            })
        })
    }

    /// Runs `body`, an `#[inline(always)]` closure, on each row: threaded and vectorised.
    pub(crate) fn each_row(
        &self,
        out: &mut [f32],
        width: usize,
        body: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        self.pool.rows(out, width, |row, out| {
            self.isa.vectorise(
                #[inline(always)]
                || body(row, out),
            );
        });
    }
}
