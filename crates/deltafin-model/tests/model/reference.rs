//! K3 and K3.1 written out plainly in `f64`, with MLA in its expanded form. It shares no code with the
//! product, and is itself checked against the goldens.

use std::collections::HashMap;
use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::goldens::{Golden, ids};
use crate::{assert_close, fixture, json};

type Vector = Vec<f64>;

pub(crate) struct Reference {
    config: Value,
    tensors: HashMap<String, Vector>,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn zip(a: &[f64], b: &[f64], join: impl Fn(f64, f64) -> f64) -> Vector {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(&a, &b)| join(a, b)).collect()
}

fn scaled(x: &[f64], factor: f64) -> Vector {
    x.iter().map(|x| x * factor).collect()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn apply(matrix: &[f64], x: &[f64]) -> Vector {
    matrix.chunks(x.len()).map(|row| dot(row, x)).collect()
}

/// The average of the vectors, weighted by the softmax of their scores.
fn attend(scored: Vec<(f64, Vector)>) -> Vector {
    let top = scored.iter().map(|pair| pair.0).fold(f64::MIN, f64::max);
    let total: f64 = scored.iter().map(|pair| (pair.0 - top).exp()).sum();
    let terms = scored.iter().map(|(score, v)| scaled(v, (score - top).exp() / total));
    terms.reduce(|a, b| zip(&a, &b, |a, b| a + b)).unwrap()
}

impl Reference {
    pub(crate) fn open(dir: &Path) -> Self {
        let mut tensors = HashMap::new();
        let paths = std::fs::read_dir(dir).unwrap().map(|file| file.unwrap().path());
        for path in paths.filter(|path| path.to_str().unwrap().contains("-of-")) {
            for (name, tensor) in
                SafeTensors::deserialize(&std::fs::read(path).unwrap()).unwrap().iter()
            {
                let (data, float) = (tensor.data(), |bytes| f64::from(f32::from_le_bytes(bytes)));
                let values = match tensor.dtype() {
                    Dtype::F32 => data.as_chunks().0.iter().copied().map(float).collect(),
                    Dtype::BF16 => {
                        data.as_chunks().0.iter().map(|&[a, b]| float([0, 0, a, b])).collect()
                    }
                    _ => data.iter().copied().map(f64::from).collect(),
                };
                let name = name.trim_start_matches("language_model.").trim_start_matches("model.");
                tensors.insert(name.trim_end_matches(".weight").to_owned(), values);
            }
        }
        Self { config: json(&dir.join("config.json"))["text_config"].take(), tensors }
    }

    fn number(&self, key: &str) -> f64 {
        self.config[key].as_f64().or(self.config["linear_attn_config"][key].as_f64()).unwrap()
    }

    fn size(&self, key: &str) -> usize {
        self.number(key) as usize
    }

    fn weight(&self, at: &str, name: &str) -> &[f64] {
        &self.tensors[&format!("{at}{name}")]
    }

    fn linear(&self, at: &str, name: &str, x: &[f64]) -> Vector {
        if self.tensors.contains_key(&format!("{at}{name}")) {
            return apply(self.weight(at, name), x);
        }
        let scales = self.weight(at, &format!("{name}.weight_scale"));
        let codes = self
            .weight(at, &format!("{name}.weight_packed"))
            .iter()
            .flat_map(|&b| [b as usize % 16, b as usize / 16]);
        let value = |(index, code): (usize, usize)| {
            [1.0, -1.0][code / 8]
                * [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8]
                * (scales[index / 32] - 127.0).exp2()
        };
        apply(&codes.enumerate().map(value).collect::<Vector>(), x)
    }

    fn norm(&self, at: &str, name: &str, x: &[f64]) -> Vector {
        let eps = if name.ends_with("_a_layernorm") { 1e-6 } else { self.number("rms_norm_eps") };
        let rms = (dot(x, x) / x.len() as f64 + eps).sqrt();
        zip(x, self.weight(at, name), |x, gain| gain * x / rms)
    }

    fn mlp(&self, at: &str, [gate, up, down]: [&str; 3], x: &[f64]) -> Vector {
        let (b1, b2) =
            (self.number("activation_situ_beta"), self.number("activation_situ_linear_beta"));
        let situ = |g: f64, u: f64| b1 * (g / b1).tanh() * sigmoid(g) * b2 * (u / b2).tanh();
        self.linear(at, down, &zip(&self.linear(at, gate, x), &self.linear(at, up, x), situ))
    }

    fn read(&self, at: &str, mix: &str, norm: &str, inputs: &[Vector]) -> Vector {
        let score = |v: &Vector| {
            dot(
                &self.norm(at, &format!("{mix}_res_norm"), v),
                self.weight(at, &format!("{mix}_res_proj")),
            )
        };
        self.norm(at, norm, &attend(inputs.iter().map(|v| (score(v), v.clone())).collect()))
    }

    /// The heads' outputs for the last of `xs`.
    fn kda(&self, at: &str, xs: &[Vector]) -> Vector {
        let (d, taps) = (self.size("head_dim"), self.size("short_conv_kernel_size"));
        let [q, k, v] = ["q", "k", "v"].map(|part| {
            let raw: Vec<_> =
                xs.iter().map(|x| self.linear(at, &format!("{part}_proj"), x)).collect();
            let channel = |t: usize, (c, w): (usize, &[f64])| {
                let y: f64 =
                    (0..taps.min(t + 1)).map(|back| w[taps - 1 - back] * raw[t - back][c]).sum();
                y * sigmoid(y)
            };
            let conv = self.weight(at, &format!("{part}_conv1d"));
            (0..xs.len())
                .map(|t| conv.chunks(taps).enumerate().map(|c| channel(t, c)).collect())
                .collect::<Vec<Vector>>()
        });
        let unit = |x: &[f64]| scaled(x, 1.0 / (dot(x, x) + 1e-6).sqrt());
        let head = |h: usize| {
            let (own, mut columns) = (h * d..(h + 1) * d, vec![vec![0.0; d]; d]);
            for (t, x) in xs.iter().enumerate() {
                let z = self.linear(at, "f_b_proj", &self.linear(at, "f_a_proj", x));
                let decay = |z, bias| {
                    (self.number("gate_lower_bound")
                        * sigmoid(self.weight(at, "A_log")[h].exp() * (z + bias)))
                    .exp()
                };
                let alpha = zip(&z[own.clone()], &self.weight(at, "dt_bias")[own.clone()], decay);
                let (k, beta) =
                    (unit(&k[t][own.clone()]), sigmoid(self.linear(at, "b_proj", x)[h]));
                for (s, v) in columns.iter_mut().zip(&v[t][own.clone()]) {
                    *s = zip(s, &alpha, |s, alpha| s * alpha);
                    let delta = beta * (v - dot(s, &k));
                    *s = zip(s, &k, |s, k| s + k * delta);
                }
            }
            let q = scaled(&unit(&q[xs.len() - 1][own]), 1.0 / (d as f64).sqrt());
            self.norm(at, "o_norm", &apply(&columns.concat(), &q))
        };
        (0..self.size("num_heads")).flat_map(head).collect()
    }

    /// Those of `xs` that the last attends to. `cq` is its query's latent.
    fn chosen<'a>(&self, at: &str, xs: &'a [Vector], cq: &[f64]) -> Vec<&'a Vector> {
        let Some(top_k) = self.config["dsa_config"]["index_topk"].as_u64() else {
            return xs.iter().collect();
        };
        let q = self.linear(at, "indexer.wq_b", cq);
        let a = self.linear(at, "indexer.weights_proj", &xs[xs.len() - 1]);
        let score = |x: &Vector| {
            let u = self.linear(at, "indexer.wk", x);
            let mean = u.iter().sum::<f64>() / u.len() as f64;
            let k =
                self.norm(at, "indexer.k_norm", &u.iter().map(|u| u - mean).collect::<Vector>());
            let k = zip(&k, self.weight(at, "indexer.k_norm.bias"), |k, bias| k + bias);
            dot(&a, &apply(&q, &k).iter().map(|product| product.max(0.0)).collect::<Vector>())
        };
        let mut scored: Vec<_> = xs.iter().map(|x| (score(x), x)).collect();
        // The sort is stable, so the lower position wins a tie.
        scored.sort_by(|a, b| b.0.partial_cmp(&a.0).unwrap());
        scored.into_iter().take(top_k as usize).map(|(_, x)| x).collect()
    }

    fn mla(&self, at: &str, xs: &[Vector]) -> Vector {
        let [n, r, dv, rank] =
            ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"]
                .map(|key| self.size(key));
        let q = self.norm(at, "q_a_layernorm", &self.linear(at, "q_a_proj", &xs[xs.len() - 1]));
        let chosen = self.chosen(at, xs, &q);
        let head = |(h, q): (usize, &[f64])| {
            let position = |x: &Vector| {
                let kv = self.linear(at, "kv_a_proj_with_mqa", x);
                let up =
                    self.linear(at, "kv_b_proj", &self.norm(at, "kv_a_layernorm", &kv[..rank]));
                let (key, value) = up[h * (n + dv)..][..n + dv].split_at(n);
                (dot(q, &[key, &kv[rank..]].concat()) / ((n + r) as f64).sqrt(), value.to_vec())
            };
            attend(chosen.iter().copied().map(position).collect())
        };
        self.linear(at, "q_b_proj", &q).chunks(n + r).enumerate().flat_map(head).collect()
    }

    fn moe(&self, at: &str, x: &[f64]) -> Vector {
        let s: Vector = self.linear(at, "gate", x).into_iter().map(sigmoid).collect();
        let biased = zip(&s, self.weight(at, "gate.e_score_correction_bias"), |s, bias| s + bias);
        let mut chosen: Vec<_> = (0..s.len()).collect();
        chosen.sort_by(|&a, &b| biased[b].total_cmp(&biased[a]));
        chosen.truncate(self.size("num_experts_per_token"));
        let factor =
            self.number("routed_scaling_factor") / chosen.iter().map(|&e| s[e]).sum::<f64>();
        let z = self.linear(at, "routed_expert_down_proj", x);
        let terms = chosen.iter().map(|&e| {
            scaled(&self.mlp(&format!("{at}experts.{e}."), ["w1", "w3", "w2"], &z), s[e] * factor)
        });
        let y = self.norm(
            at,
            "routed_expert_norm",
            &terms.reduce(|a, b| zip(&a, &b, |a, b| a + b)).unwrap(),
        );
        let shared =
            self.mlp(&format!("{at}shared_experts."), ["gate_proj", "up_proj", "down_proj"], x);
        zip(&self.linear(at, "routed_expert_up_proj", &y), &shared, |a, b| a + b)
    }

    /// The logits at every position, one row after another.
    pub(crate) fn logits(&self, tokens: &[u32]) -> Vec<f32> {
        let (hidden, mut logits) = (self.size("hidden_size"), Vec::new());
        let mut seen = vec![Vec::new(); self.size("num_hidden_layers")];
        for &token in tokens {
            // The finished blocks, and last the running sum.
            let mut stream =
                vec![self.weight("", "embed_tokens")[token as usize * hidden..][..hidden].to_vec()];
            let add = |stream: &mut Vec<Vector>, y: Vector| {
                stream.last_mut().map(|sum| *sum = zip(sum, &y, |a, b| a + b))
            };
            for (layer, xs) in seen.iter_mut().enumerate() {
                let (at, attn) = (format!("layers.{layer}."), format!("layers.{layer}.self_attn."));
                xs.push(self.read(&at, "self_attention", "input_layernorm", &stream));
                if layer % self.size("attn_res_block_size") == 0 {
                    stream.push(vec![0.0; hidden]);
                }
                let is_kda = ids(&self.config["linear_attn_config"]["kda_layers"])
                    .contains(&(layer as u32 + 1));
                let o = if is_kda { self.kda(&attn, xs) } else { self.mla(&attn, xs) };
                let gated = zip(&o, &self.linear(&attn, "g_proj", &xs[xs.len() - 1]), |o, g| {
                    o * sigmoid(g)
                });
                add(&mut stream, self.linear(&attn, "o_proj", &gated));
                let x = self.read(&at, "mlp", "post_attention_layernorm", &stream);
                match layer < self.size("first_k_dense_replace") {
                    true => add(
                        &mut stream,
                        self.mlp(&format!("{at}mlp."), ["gate_proj", "up_proj", "down_proj"], &x),
                    ),
                    false => add(&mut stream, self.moe(&format!("{at}block_sparse_moe."), &x)),
                };
            }
            logits.extend(self.linear(
                "",
                "lm_head",
                &self.read("", "output_attn", "norm", &stream),
            ));
        }
        logits.into_iter().map(|logit| logit as f32).collect()
    }
}

#[test]
fn the_plain_reference_gives_the_golden_logits() {
    let golden = Golden::of("tiny-k3");
    let logits =
        Reference::open(&fixture("tiny-k3")).logits(&ids(&golden.json["cases"][1]["prompt_ids"]));
    assert_close(&logits, &golden.floats("p7.logits"), 1e-4);
}
