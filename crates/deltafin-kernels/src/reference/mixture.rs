use proptest::prelude::*;
use rand::seq::SliceRandom;

use super::matmul::{Kind, Weights, kinds};
use super::{BACKENDS, Draw, assert_same_bits, cases, tensor};
use crate::{Activation, Mixture, Mlp, Scoring};

const WIDTH: usize = 64;
const EXPERTS: usize = 5;

fn check(seed: u64, kind: Kind, activation: Activation, rows: usize, together: usize) {
    let mut draw = Draw::new(seed);
    let shapes = [(32, WIDTH), (32, WIDTH), (WIDTH, 32)];
    let experts = [(); EXPERTS]
        .map(|()| shapes.map(|(rows, cols)| Weights::new(&mut draw, kind, rows, cols)));
    let x = draw.rows(rows, WIDTH);
    let routes =
        BACKENDS[0].route(&tensor(&draw.rows(rows, EXPERTS)), Scoring::Softmax, 4).unwrap();

    let row = |(row, x): (usize, &Vec<f32>)| {
        let mut chosen: Vec<_> =
            routes.ids.iter().zip(&routes.weights).skip(row * 4).take(4).collect();
        chosen.sort_by_key(|&(id, _)| id);
        chosen.into_iter().fold(vec![0.0; WIDTH], |sums, (&id, weight)| {
            let [gate, up, down] = &experts[id as usize];
            let mut joined = gate.times(x);
            activation.join(&mut joined, &up.times(x));
            down.times(&joined)
                .into_iter()
                .zip(sums)
                .map(|(out, sum)| weight.mul_add(out, sum))
                .collect()
        })
    };
    let expected: Vec<_> = x.iter().enumerate().map(row).collect();

    let mlps = experts.iter().map(|[gate, up, down]| Mlp {
        gate: gate.matrix(),
        up: up.matrix(),
        down: down.matrix(),
    });
    let mut arrivals: Vec<_> = (0..).zip(mlps).collect();
    arrivals.shuffle(&mut draw.0);
    assert_same_bits(&expected, |backend| {
        let mut mixture = Mixture::new(backend, tensor(&x), &routes, activation)?;
        arrivals.chunks(together).try_for_each(|experts| mixture.add(experts))?;
        mixture.finish()
    });
}

proptest! {
    #![proptest_config(cases(16))]

    #[test]
    fn a_mixture_equals_the_reference_in_any_order_of_arrival(
        seed: u64, kind in kinds(), situ: bool, rows in 1..12usize, together in 1..6usize,
    ) {
        let capped = Activation::Situ { gate_cap: 4.0, up_cap: 25.0 };
        check(seed, kind, if situ { capped } else { Activation::Silu }, rows, together);
    }
}

#[test]
fn an_expert_with_more_rows_than_a_batch_equals_the_reference() {
    check(1, Kind::Mxfp4, Activation::Silu, 400, 2);
}

#[test]
fn a_mixture_that_lacks_an_expert_is_an_error() {
    let x = tensor(&[vec![0.0, 1.0]]);
    let routes = BACKENDS[0].route(&x, Scoring::Softmax, 1).unwrap();
    let mixture = Mixture::new(&BACKENDS[0], x, &routes, Activation::Silu).unwrap();
    assert!(mixture.finish().unwrap_err().to_string().contains("expert 1 was chosen"));
}

#[test]
fn the_lower_id_wins_a_tie_and_the_bias_stays_out_of_the_weights() {
    let scoring = Scoring::Sigmoid { bias: &vec![0.0, 0.0, 0.0, 1.0].into(), total: 3.0 };
    for backend in BACKENDS.iter() {
        let routes = backend.route(&tensor(&[vec![0.0; 4]]), scoring, 2).unwrap();
        assert_eq!((routes.ids, routes.weights), (vec![3, 0], vec![1.5, 1.5]));
        let routes =
            backend.route(&tensor(&[vec![-1.0, -0.0, 0.0, 0.0]]), Scoring::Softmax, 2).unwrap();
        assert_eq!((routes.ids, routes.weights), (vec![1, 2], vec![0.5, 0.5]));
    }
}
