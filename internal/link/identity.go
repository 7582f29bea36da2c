// Package link connects agents. It authenticates every connection, and runs the
// control link that carries their notifications, calls, files and heartbeats.
package link

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io"
	"net"
)

// ID is the SHA-256 of an agent's public key.
type ID = [32]byte

// Token is the secret that admits a dialler to an agent's listeners.
type Token = [32]byte

var (
	// ErrWrongAgent means that the agent at an address is not the one that was dialled.
	// That says nothing of the one dialled: hosts have addresses in common, such as a container bridge's.
	ErrWrongAgent = errors.New("a different agent answers there")
	// ErrRestarted is ErrWrongAgent, where the one that answers has the same name.
	ErrRestarted = fmt.Errorf("%w, under the same name", ErrWrongAgent)
)

// Identity is one incarnation of an agent. Every connection starts with a TLS
// 1.3 handshake in which both sides prove their ID, after which the dialler
// shows the listener's token.
type Identity struct {
	ID    ID
	Token Token
	cert  tls.Certificate
}

// NewIdentity makes a fresh key and token for the named agent.
func NewIdentity(name string) (*Identity, error) {
	random := make([]byte, ed25519.SeedSize+len(Token{}))
	_, _ = rand.Read(random) // it never fails
	return newIdentity(random, name)
}

// nameTag stands for a name in a certificate, which anyone who connects can read.
func nameTag(name string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(name))) }

func newIdentity(material []byte, name string) (*Identity, error) {
	private := ed25519.NewKeyFromSeed(material[:ed25519.SeedSize])
	public := private.Public().(ed25519.PublicKey)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: nameTag(name)}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	return &Identity{
		ID: sha256.Sum256(public), Token: Token(material[ed25519.SeedSize:]),
		cert: tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private},
	}, err
}

// Holds reports whether t is this identity's token.
func (id *Identity) Holds(t Token) bool { return subtle.ConstantTimeCompare(t[:], id.Token[:]) == 1 }

// config records the other side's ID in c, and pins it if want is not nil.
func (id *Identity) config(c *Conn, want *Target) *tls.Config {
	return &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{id.cert},
		ClientAuth:                  tls.RequireAnyClientCert,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		InsecureSkipVerify:          true, // no authority is involved: VerifyConnection pins the key
		VerifyConnection: func(state tls.ConnectionState) error {
			key, ok := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey)
			c.Peer = sha256.Sum256(key)
			switch {
			case ok && (want == nil || c.Peer == want.ID):
				return nil
			case want != nil && state.PeerCertificates[0].Subject.CommonName == nameTag(want.Name):
				return ErrRestarted
			}
			return ErrWrongAgent
		},
	}
}

// client authenticates to a target over sock, which it closes on failure.
func (id *Identity) client(ctx context.Context, sock net.Conn, t *Target) (*Conn, error) {
	c := Adopt(sock)
	c.tls = tls.Client(&c.under, id.config(c, t))
	return c, c.During(ctx, func() error {
		_, err := c.tls.Write(t.Token[:])
		return err
	})
}

func (id *Identity) server(ctx context.Context, sock net.Conn) (*Conn, error) {
	c := Adopt(sock)
	c.tls = tls.Server(&c.under, id.config(c, nil))
	return c, c.During(ctx, func() error {
		var token Token
		if _, err := io.ReadFull(c.tls, token[:]); err != nil {
			return err
		}
		if !id.Holds(token) {
			return fmt.Errorf("%v does not hold this agent's metadata", sock.RemoteAddr())
		}
		return nil
	})
}
