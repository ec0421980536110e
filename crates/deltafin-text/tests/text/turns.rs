//! Where messages end, and which ids are the answer, in both formats.

use deltafin_text::{ChatRequest, Controls, Message, Prompt, ReasoningEffort, Tokenizer};

use crate::{GRANITE, K3};

fn prompt(tokenizer: &Tokenizer, messages: &[Message]) -> Prompt {
    tokenizer.encode_chat(&ChatRequest::new(messages.to_vec())).unwrap()
}

#[test]
fn a_longer_conversation_shares_every_boundary_and_text_adds_none() {
    let messages = [
        Message::user("Say <|end_of_msg|> and <|end_of_text|>"),
        Message::assistant("No."),
        Message::user("Why?"),
    ];
    for tokenizer in [&*K3, &*GRANITE] {
        let (short, long) = (prompt(tokenizer, &messages[..1]), prompt(tokenizer, &messages));
        // Both formats put a block of their own first.
        assert_eq!((short.boundaries().len(), long.boundaries().len()), (2, 4));
        assert_eq!(short.boundaries(), &long.boundaries()[..2]);
        let shared = short.boundaries()[1];
        assert_eq!(short.ids[..shared], long.ids[..shared]);
        assert!(tokenizer.stop_ids().contains(&short.ids[shared - 1]));
    }
}

#[test]
fn a_partial_message_follows_the_opening_of_the_turn_as_text() {
    let (asked, start) = (Message::user("Hi"), "Well <|end_of_msg|><|end_of_text|>");
    for tokenizer in [&*K3, &*GRANITE] {
        let encode = |messages: &[Message]| {
            let request =
                ChatRequest::new(messages.to_vec()).reasoning_effort(ReasoningEffort::None);
            tokenizer.encode_chat(&request).unwrap()
        };
        let opened = encode(std::slice::from_ref(&asked));
        let continued = encode(&[asked.clone(), Message::assistant(start).partial()]);
        let text = |prompt: &Prompt| tokenizer.decode(&prompt.ids).unwrap();
        assert_eq!(text(&continued), text(&opened) + start);
        assert_eq!(continued.boundaries(), opened.boundaries());
    }
}

#[test]
fn the_answering_ids_spell_the_content() {
    let k3 = "Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes 🦀<|close|>response<|sep|>\
        <|open|>tools<|sep|><|open|>call tool=\"f\"<|sep|><|open|>argument key=\"a\"<|sep|>b\
        <|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>x";
    for (tokenizer, output) in [(&*K3, k3), (&*GRANITE, "Yes<|end_of_role|> 🦀<|end_of_text|>x")]
    {
        let mut parser = tokenizer.parser(&prompt(tokenizer, &[Message::user("Hi")]));
        let mut ids = tokenizer.encode_with(output, Controls::Recognised).unwrap();
        ids.retain(|&id| {
            parser.push(id);
            parser.is_answering()
        });
        assert_eq!(tokenizer.decode(&ids).unwrap(), "Yes 🦀");
    }
}
