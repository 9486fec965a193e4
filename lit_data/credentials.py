"""Finding the parts of a URL that grant access, in any text that holds one."""

import re

# A web address's user without a password is a token.
_PASSWORD = re.compile(r"(://[^/\s:]*:|\bhttps?://(?![^/\s:]*:[^/\s]*@))[^/\s]*(?=@)")
_SECRET = re.compile(
    r"([?&](?:[\w-]*(?:signature|token|secret|password|credential|api_?key)|sig)=)[^&\s:'\"\\]*",
    re.IGNORECASE,
)
_SIGNATURE = re.compile(r"[?&](?:[\w-]*signature|sig)=", re.IGNORECASE)
# What S3, CloudFront, Google Cloud and Azure write anew each time that they sign.
_SIGNING = re.compile(
    r"(?<=[?&])(?:x-(?:amz|goog)-[\w-]+|[\w-]*signature|expires|policy|key-pair-id|awsaccesskeyid"
    r"|googleaccessid|sig|s[etpvrs]|sip|spr|srt|sk[etsv]|sk[ot]id)=[^&\s'\"]*&?",
    re.IGNORECASE,
)


def without_secrets(text: str) -> str:
    """Put stars in place of passwords, signatures and tokens."""
    return _SECRET.sub(r"\1***", _PASSWORD.sub(r"\1***", text))


def has_secrets(text: str) -> bool:
    """Tell whether there are any."""
    return without_secrets(text) != text


def unsigned(text: str) -> str:
    """Leave out what changes when a URL is signed anew.

    The rest of a query stays, as it may be all that names the file.
    """
    return _SIGNING.sub("", text).rstrip("?&") if "?" in text and _SIGNATURE.search(text) else text
