//! Saving and restoring states, and taking a feed out of a pass.

use deltafin_model::{Device, Feed, Model, Spine};

use crate::{all_logits, assert_same_bits, fixture, run};

/// A sequence that is restored at a length inside a pass, or at its end, goes on with the same bits.
/// So do the feeds of a pass that is split between two layers.
pub(crate) fn check_snapshots(device: Device) {
    let ids = crate::long_passes::prompt(70);
    for name in ["tiny-k3", "tiny-granite-moe"] {
        let model = Model::builder(fixture(name)).device(device).open().unwrap();
        let expected = all_logits(&model, &ids);
        let mut pass = model.pass([
            Feed::ids(model.sequence(), &ids[..3]),
            Feed::ids(model.sequence(), &ids[..68]).snapshot_at(&[64, 66]),
            Feed::ids(model.sequence(), &ids[..5]),
        ]);
        (0..2).for_each(|_| pass.advance().unwrap());
        let mut long = pass.split_off(1).unwrap().finish().unwrap().remove(0);
        let short = pass.finish().unwrap().into_iter().flat_map(|output| output.logits);
        let found: Vec<_> = short.chain(long.logits).collect();
        assert_same_bits(&found, &[2, 4, 67].map(|row| expected[row].clone()));

        let mut states = long.sequence.take_snapshots();
        states.resize(2, Vec::new());
        states.push(long.sequence.save_recurrence().unwrap());
        let pages = [0, 1].map(|page| long.sequence.save_page(page).unwrap());
        for (len, state) in [64usize, 66, 68].into_iter().zip(states) {
            let pages = [&pages[0][..], &pages[1]];
            let sequence = model.restore(len, &pages[..len.div_ceil(64)], &state).unwrap();
            let found = run(&model, Feed::ids(sequence, &ids[len..]).logits(70 - len)).1;
            assert_same_bits(&found, &expected[len..]);
        }
    }
}

#[test]
fn restored_sequences_and_split_passes_keep_their_bits() {
    check_snapshots(Device::Cpu);
}

/// Snapshots on users' disks hold the bits that the release which wrote them computed.
#[test]
fn the_arithmetic_is_that_of_the_fingerprint() {
    let sums =
        [("tiny-k3", Spine::Bf16), ("tiny-k3", Spine::Int8), ("tiny-granite-moe", Spine::Bf16)]
            .map(|(name, spine)| {
                let model =
                    Model::builder(fixture(name)).device(Device::Cpu).spine(spine).open().unwrap();
                assert!(model.fingerprint().starts_with("3 CPU"));
                let logits = all_logits(&model, &(0..70).collect::<Vec<_>>()).concat();
                logits.iter().fold(0u32, |sum, logit| sum.rotate_left(5) ^ logit.to_bits())
            });
    assert_eq!(
        sums,
        [553_929_389, 3_827_856_706, 4_104_519_222],
        "the bits have changed: raise `ARITHMETIC` in snapshot.rs"
    );
}
