//! TLS 1.3 with raw public keys (RFC 7250), so there are no certificates.
//!
//! Both ends prove that they hold a key of this job. Only public keys cross the communicator, so
//! whoever reads the job's connect can neither call a server nor pose as one.

use std::collections::HashSet;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::ring::{self, cipher_suite};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, ServerConfig,
    SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::partitioned::credentials::{PrivateKey, PublicKey, TlsKeys};

/// What comes before the 32 bytes of an Ed25519 private key in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];
const HTTP2: &[u8] = b"h2";

fn key_pair(private: &PrivateKey) -> Arc<CertifiedKey> {
    let encoded = [&PKCS8_PREFIX[..], private].concat();
    let key = ring::sign::any_eddsa_type(&encoded.into()).expect("any 32 bytes are a key");
    let public = key.public_key().expect("an Ed25519 key has a public half").to_vec();
    Arc::new(CertifiedKey::new(vec![public.into()], key))
}

pub(in crate::partitioned) fn public_key(private: &PrivateKey) -> PublicKey {
    key_pair(private).cert[0].to_vec()
}

/// Not rustls's default for the process, which belongs to the program.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc is far larger")]
fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() })
}

/// Serves only the holders of this job's keys.
pub(super) fn acceptor(keys: &TlsKeys) -> TlsAcceptor {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .expect("the cipher suite is of TLS 1.3")
        .with_client_cert_verifier(Arc::new(TrustedKeys(keys.public.iter().cloned().collect())))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key_pair(
            &keys.private,
        ))));
    config.alpn_protocols = vec![HTTP2.into()];
    config.send_tls13_tickets = 0;
    Arc::new(config).into()
}

/// Connects only to the holder of `rank`'s key.
pub(super) fn connector(keys: &TlsKeys, rank: usize) -> TlsConnector {
    let trusted = TrustedKeys(keys.public.get(rank).cloned().into_iter().collect());
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .expect("the cipher suite is of TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(trusted))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key_pair(
            &keys.private,
        ))));
    config.alpn_protocols = vec![HTTP2.into()];
    config.resumption = Resumption::disabled();
    Arc::new(config).into()
}

/// The keys that the other end may have.
#[derive(Debug)]
struct TrustedKeys(HashSet<PublicKey>);

type TlsResult<T> = Result<T, rustls::Error>;

impl TrustedKeys {
    fn ensure_known(&self, key: &CertificateDer) -> TlsResult<()> {
        match self.0.contains(key.as_ref()) {
            true => Ok(()),
            false => Err(CertificateError::UnknownIssuer.into()),
        }
    }
}

/// What the two kinds of verifier have in common. Anyone can show a public key: only the signature
/// of the handshake proves that the other end has the private half.
macro_rules! signature_checks {
    () => {
        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> TlsResult<HandshakeSignatureValid> {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, &algorithms)
        }

        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> TlsResult<HandshakeSignatureValid> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for TrustedKeys {
    signature_checks!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer,
        _intermediates: &[CertificateDer],
        _name: &ServerName,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> TlsResult<ServerCertVerified> {
        self.ensure_known(key).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for TrustedKeys {
    signature_checks!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer,
        _intermediates: &[CertificateDer],
        _now: UnixTime,
    ) -> TlsResult<ClientCertVerified> {
        self.ensure_known(key).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    const SERVER: PrivateKey = [1; 32];
    const CLIENT: PrivateKey = [2; 32];
    const STRANGER: PrivateKey = [3; 32];

    fn keys(private: PrivateKey) -> TlsKeys {
        TlsKeys { private, public: vec![public_key(&SERVER), public_key(&CLIENT)] }
    }

    /// Shows the public half of `shown`, but signs with another key.
    fn forged(shown: &PrivateKey) -> Arc<CertifiedKey> {
        Arc::new(CertifiedKey::new(key_pair(shown).cert.clone(), key_pair(&STRANGER).key.clone()))
    }

    /// Whether a byte gets from the client to the server.
    fn talks(client: TlsConnector, server: TlsAcceptor) -> bool {
        let (near, far) = duplex(1 << 16);
        let send = async {
            let mut stream = client.connect("rowfeed".try_into().unwrap(), near).await?;
            stream.write_u8(7).await?;
            stream.flush().await.map(|()| stream)
        };
        let receive = async { server.accept(far).await?.read_u8().await };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async { tokio::join!(send, receive) }).1.is_ok()
    }

    #[test]
    fn each_end_needs_a_key_of_the_job_and_the_server_that_of_its_rank() {
        assert!(talks(connector(&keys(CLIENT), 0), acceptor(&keys(SERVER))));
        assert!(!talks(connector(&keys(STRANGER), 0), acceptor(&keys(SERVER))));
        assert!(!talks(connector(&keys(CLIENT), 0), acceptor(&keys(STRANGER))));
        assert!(!talks(connector(&keys(CLIENT), 1), acceptor(&keys(SERVER))));
    }

    #[test]
    fn a_public_key_without_its_private_half_opens_nothing() {
        let client = connector(&keys(CLIENT), 0);
        let server = acceptor(&keys(SERVER));

        let mut config = ServerConfig::clone(server.config());
        config.cert_resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(forged(&SERVER)));
        assert!(!talks(client.clone(), Arc::new(config).into()));

        let mut config = ClientConfig::clone(client.config());
        config.client_auth_cert_resolver =
            Arc::new(AlwaysResolvesClientRawPublicKeys::new(forged(&CLIENT)));
        assert!(!talks(Arc::new(config).into(), server));
    }
}
