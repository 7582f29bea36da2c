package etcd_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/ferryxfer/ferry/internal/testenv"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func freeAddr() string {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	defer l.Close()
	return l.Addr().String()
}

// server is a real etcd on loopback.
type server struct {
	t            *testing.T
	url, peerURL string
	dir          string
	flags        []string
	tls          *tls.Config
	cmd          *exec.Cmd
}

func newServer(t *testing.T) *server {
	_, err := os.Stat(os.Getenv("FERRY_TEST_ETCD"))
	testenv.Need(t, "the etcd that make test puts in FERRY_TEST_ETCD", err)
	s := &server{t: t, url: "http://" + freeAddr(), peerURL: "http://" + freeAddr(), dir: t.TempDir()}
	t.Cleanup(s.kill)
	return s
}

// useTLS borrows the standard library's test certificate, and returns its file.
func (s *server) useTLS() string {
	donor := httptest.NewTLSServer(nil)
	defer donor.Close()
	cert, key := filepath.Join(s.dir, "cert"), filepath.Join(s.dir, "key")
	for file, block := range map[string]*pem.Block{
		cert: {Type: "CERTIFICATE", Bytes: donor.Certificate().Raw},
		key:  {Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(donor.TLS.Certificates[0].PrivateKey))},
	} {
		require.NoError(s.t, os.WriteFile(file, pem.EncodeToMemory(block), 0o600))
	}
	s.url, s.flags, s.tls = "https://"+freeAddr(), []string{"--cert-file", cert, "--key-file", key}, &tls.Config{RootCAs: x509.NewCertPool()}
	s.tls.RootCAs.AddCert(donor.Certificate())
	return cert
}

func (s *server) start() *server {
	s.cmd = exec.Command(os.Getenv("FERRY_TEST_ETCD"), append(s.flags, "--data-dir", filepath.Join(s.dir, "data"), "--unsafe-no-fsync",
		"--listen-client-urls", s.url, "--advertise-client-urls", s.url, "--listen-peer-urls", s.peerURL,
		"--initial-advertise-peer-urls", s.peerURL, "--initial-cluster", "default="+s.peerURL)...)
	require.NoError(s.t, s.cmd.Start())
	eventually(s.t, "etcd", func() bool {
		ctx, cancel := context.WithTimeout(s.t.Context(), 300*time.Millisecond)
		defer cancel()
		_, err := s.client().Get(ctx, "x")
		return err == nil
	})
	return s
}

// kill lets etcd write its data out first.
func (s *server) kill() {
	if s.cmd != nil {
		require.NoError(s.t, s.cmd.Process.Signal(syscall.SIGTERM))
		_ = s.cmd.Wait() // it reports the signal
		s.cmd = nil
	}
}

func (s *server) client() *clientv3.Client {
	c := must(clientv3.New(clientv3.Config{Endpoints: []string{s.url}, TLS: s.tls, Logger: zap.NewNop()}))
	s.t.Cleanup(func() { _ = c.Close() }) // a test may have closed it
	return c
}

// metric reads one of etcd's Prometheus metrics.
func (s *server) metric(name string) int {
	response, err := http.Get(s.url + "/metrics")
	require.NoError(s.t, err)
	defer response.Body.Close()
	match := regexp.MustCompile(`(?m)^` + name + ` (.*)$`).FindSubmatch(must(io.ReadAll(response.Body)))
	require.NotNil(s.t, match, name)
	return int(must(strconv.ParseFloat(string(match[1]), 64)))
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, time.Minute, 10*time.Millisecond, "waiting for %s", what)
}
