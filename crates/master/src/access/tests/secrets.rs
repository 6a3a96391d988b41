//! Each principal's own space for secrets.

use allot_proto::v1::secrets_client::SecretsClient;
use allot_proto::v1::{self, TokenKind};

use super::{Site, with};

#[tokio::test]
async fn a_principal_at_its_limit_can_still_replace_a_secret_and_takes_nothing_from_another() {
    let site = Site::secured().await;
    let client = SecretsClient::new(site.routes.clone());
    // One name begins with the other, as the keys of their records then do.
    let ann = site.token("ann", TokenKind::Framework).await;
    let anne = site.token("anne", TokenKind::Framework).await;
    let set = async |token: &str, number: usize| {
        let value = vec![b'x'; allot_model::limits::SECRET_BYTES];
        let request =
            v1::SetSecretRequest { name: format!("s{number}"), value, ..Default::default() };
        client.clone().set_secret(with(token, request)).await
    };
    for number in 0..63 {
        set(&ann, number).await.unwrap();
    }
    assert!(set(&ann, 63).await.unwrap_err().message().contains("too many bytes"));
    set(&ann, 0).await.unwrap();
    set(&anne, 63).await.unwrap();

    for (token, expected) in [(&ann, 63), (&anne, 1), (&site.admin, 64)] {
        let mut page = v1::Page { size: 10, token: String::new() };
        let mut listed = 0;
        loop {
            let request = v1::ListSecretsRequest { page: Some(page.clone()) };
            let answer =
                client.clone().list_secrets(with(token, request)).await.unwrap().into_inner();
            listed += answer.secrets.len();
            page.token = answer.next_page_token;
            if page.token.is_empty() {
                break;
            }
        }
        assert_eq!(listed, expected);
    }

    let secret = |number| v1::SecretRef { name: format!("s{number}"), variable: None };
    let request =
        v1::CheckSecretsRequest { secrets: (0..5).map(secret).collect(), ..Default::default() };
    let refusal = client.clone().check_secrets(with(&ann, request)).await.unwrap_err();
    assert!(refusal.message().contains("secrets of one task"), "{refusal}");
}
