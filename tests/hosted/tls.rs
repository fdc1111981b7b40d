//! TLS certificate verification. Root certificates are loaded once, so each case starts a new process.

use std::path::Path;
use std::process::Command;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::support::prelude::*;

fn create_server_config(directory: &Path, subject_alt_name: &str) -> ServerConfig {
    let openssl_output = Command::new("openssl")
        .args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test".split(' '))
        .args("-keyout key.pem -out cert.pem -addext basicConstraints=CA:FALSE -addext".split(' '))
        .arg(format!("subjectAltName={subject_alt_name}"))
        .current_dir(directory)
        .output()
        .expect("this test needs openssl");
    assert!(openssl_output.status.success(), "{openssl_output:?}");
    let certificate_chain = vec![CertificateDer::from_pem_file(directory.join("cert.pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(directory.join("key.pem")).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(certificate_chain, key)
        .unwrap()
}

/// Sends a job to an endpoint with a certificate for `subject_alt_name`. Returns whether the TLS handshake
/// succeeded.
async fn is_certificate_accepted(subject_alt_name: &str, is_trusted_root: bool) -> bool {
    let directory = TempDir::new().unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(create_server_config(directory.path(), subject_alt_name)));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("https://{}", listener.local_addr().unwrap());
    let root_file = if is_trusted_root { "cert.pem" } else { "none.pem" };
    let settings = build_azure_settings(&endpoint, &[("SSL_CERT_FILE", root_file)]);
    let serve = ServeProcess::start(directory.path(), &[], &settings);
    let job = serve.submit_prompt("hello").await;

    let Ok(mut tls_stream) = acceptor.accept(listener.accept().await.unwrap().0).await else { return false };
    let model_server = Region::new("east", Profile::instant(), 1).listen().unwrap();
    let mut tcp_stream =
        TcpStream::connect(model_server.get_url().trim_start_matches("http://")).await.unwrap();
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut tls_stream, &mut tcp_stream).await });
    assert_eq!(wait_for_completion(&create_client(), &job).await["status"], "succeeded");
    true
}

#[tokio::test]
async fn certificate_requires_trusted_root_and_matching_name() {
    assert!(is_certificate_accepted("IP:127.0.0.1", true).await);
    assert!(!is_certificate_accepted("IP:127.0.0.1", false).await);
    assert!(!is_certificate_accepted("DNS:other.test", true).await);
}
