// One certificate for every server, and two for clients, made afresh for each run.

package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// cipher is the TLS 1.3 cipher of every connection. Go's cannot be configured, so the other programs are set to the one
// that Go chooses on a CPU with AES instructions.
const cipher = "TLS_AES_128_GCM_SHA256"

// The common names of the client certificates, and the names of their files.
const (
	frontName = "front" // of the front proxy that calls the measured proxy
	proxyName = "proxy" // of the measured proxy, at the origin
)

func writeCertificates(dir string) (*x509.CertPool, error) {
	caKey, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	from, until := time.Now().Add(-time.Hour), time.Now().Add(7*24*time.Hour)
	ca := &x509.Certificate{
		Subject: pkix.Name{CommonName: "bench CA"}, NotBefore: from, NotAfter: until,
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	caDER, err := x509.CreateCertificate(rand.Reader, ca, ca, caKey.Public(), caKey)
	if err != nil {
		return nil, err
	}
	encode := func(kind string, der []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}) }
	caPEM := encode("CERTIFICATE", caDER)
	files := map[string][]byte{"ca.crt": caPEM}
	for _, name := range []string{"server", frontName, proxyName} {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		if err != nil {
			return nil, err
		}
		leaf := &x509.Certificate{
			Subject: pkix.Name{CommonName: name}, NotBefore: from, NotAfter: until,
			KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		}
		if name == "server" {
			leaf.Subject.CommonName, leaf.ExtKeyUsage = "localhost", []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
			leaf.DNSNames, leaf.IPAddresses = []string{"localhost"}, []net.IP{net.IPv4(127, 0, 0, 1)}
		}
		leafDER, leafErr := x509.CreateCertificate(rand.Reader, leaf, ca, key.Public(), caKey)
		keyDER, keyErr := x509.MarshalPKCS8PrivateKey(key)
		if err := errors.Join(leafErr, keyErr); err != nil {
			return nil, err
		}
		leafPEM, keyPEM := encode("CERTIFICATE", leafDER), encode("PRIVATE KEY", keyDER)
		files[name+".crt"], files[name+".key"], files[name+".pem"] = leafPEM, keyPEM, slices.Concat(leafPEM, keyPEM)
	}
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), content, 0o600); err != nil {
			return nil, err
		}
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(caPEM)
	return roots, nil
}

// readRoots is for the driver's child processes, which start in the folder that holds the certificates.
func readRoots() (*x509.CertPool, error) {
	ca, err := os.ReadFile("ca.crt")
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	return roots, nil
}

func readFrontCertificate(dir string) ([]tls.Certificate, error) {
	both := filepath.Join(dir, frontName+".pem")
	certificate, err := tls.LoadX509KeyPair(both, both)
	return []tls.Certificate{certificate}, err
}
