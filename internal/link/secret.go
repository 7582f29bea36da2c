package link

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// minSecret makes guessing hopeless for a random secret. Anyone who can connect can test guesses offline.
const minSecret = 16

// SharedIdentity is the same for all who have the secret, so they can dial each other with no metadata.
func SharedIdentity(secret string) (*Identity, error) {
	if secret = strings.Trim(secret, "\ufeff \t\r\n"); len(secret) < minSecret {
		return nil, fmt.Errorf("the secret has %d characters; use at least %d random ones", len(secret), minSecret)
	}
	key, err := hkdf.Key(sha256.New, []byte(secret), nil, "ferry metadata exchange", ed25519.SeedSize+len(Token{}))
	if err != nil {
		return nil, err
	}
	return newIdentity(key, "")
}

// UserSecret returns the path of this user's secret, which it makes if there is none.
func UserSecret() (string, error) {
	dir, err := os.UserConfigDir()
	path := filepath.Join(dir, "ferry", "secret")
	if _, statErr := os.Stat(path); err != nil || !errors.Is(statErr, fs.ErrNotExist) {
		return path, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return path, err
	}
	// Of processes that start together, the first to link wins, and none sees half a file.
	draft := path + "." + rand.Text()
	defer os.Remove(draft)
	if err = os.WriteFile(draft, []byte(rand.Text()+"\n"), 0o600); err == nil {
		err = os.Link(draft, path)
	}
	if errors.Is(err, fs.ErrExist) {
		err = nil
	}
	return path, err
}
